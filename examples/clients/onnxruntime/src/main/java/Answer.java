import ai.djl.huggingface.tokenizers.Encoding;
import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.StringJoiner;

/** Prints, for each line of a file, every label's probability or the number. A tab separates the texts of a pair. */
public class Answer {
    public static void main(String[] args) throws Exception {
        if (args.length != 2 && !(args.length == 4 && args[2].equals("--abstain"))) {
            fail("usage: Answer MODEL_FOLDER/model.onnx texts.txt [--abstain SHARE]");
        }
        // Else DJL, whose tokenizer this is, reports its use over the network.
        System.setProperty("OPT_OUT_TRACKING", "true");
        System.setProperty("ai.djl.offline", "true");

        Path file = Path.of(args[0]);
        JsonObject config = JsonParser.parseString(Files.readString(file.resolveSibling("config.json"))).getAsJsonObject();
        String task = config.get("task").getAsString();
        if (!config.has("max_length") || task.equals("tagging")) {
            fail("This client answers for a whole text or pair, but the task of this model is " + task + ".");
        }
        Abstention abstention = abstention(config, args.length == 4 ? args[3] : "0");
        boolean takesPairs = config.has("token_type_ids");
        // Without modelMaxLength, DJL cuts texts at 512 tokens whatever maxLength says.
        String length = config.get("max_length").getAsString();
        Map<String, String> options = Map.of("truncation", "true", "maxLength", length, "modelMaxLength", length);

        OrtEnvironment runtime = OrtEnvironment.getEnvironment();
        runtime.setTelemetry(false);
        try (HuggingFaceTokenizer tokenizer = HuggingFaceTokenizer.newInstance(file.resolveSibling("tokenizer.json"), options);
                OrtSession session = runtime.createSession(file.toString())) {
            for (String line : Files.readAllLines(Path.of(args[1]))) {
                String[] pair = line.split("\t", -1);
                if (takesPairs && pair.length != 2) {
                    fail("This model takes two texts with a tab between them, got '" + line + "'.");
                }
                Encoding encoding =
                        takesPairs ? tokenizer.encode(pair[0].strip(), pair[1].strip()) : tokenizer.encode(line.strip());
                double[] values = meaning(task, outputs(runtime, session, encoding));
                StringJoiner answer = new StringJoiner("\t");
                for (int at = 0; at < values.length; at++) {
                    answer.add(config.getAsJsonObject("id2label").get(Integer.toString(at)).getAsString() + "=" + values[at]);
                }
                System.out.println(abstention.isUnsure(values) ? "no answer" : answer);
            }
        }
    }

    /** One row in each call, as the int8 file requires. Threads may share the session. */
    private static double[] outputs(OrtEnvironment runtime, OrtSession session, Encoding encoding) throws OrtException {
        long[][] inOrder = {encoding.getIds(), encoding.getAttentionMask(), encoding.getTypeIds()};
        Map<String, OnnxTensor> inputs = new HashMap<>();
        for (String name : session.getInputNames()) {
            inputs.put(name, OnnxTensor.createTensor(runtime, new long[][] {inOrder[inputs.size()]}));
        }
        try (OrtSession.Result result = session.run(inputs)) {
            float[] row = ((float[][]) result.get(0).getValue())[0];
            double[] outputs = new double[row.length];
            Arrays.setAll(outputs, at -> row[at]);
            return outputs;
        } finally {
            inputs.values().forEach(OnnxTensor::close);
        }
    }

    private static double[] meaning(String task, double[] outputs) {
        return switch (task) {
            case "regression" -> outputs;
            case "multi_label" -> Arrays.stream(outputs).map(logit -> 1 / (1 + Math.exp(-logit))).toArray();
            default -> softmax(outputs);
        };
    }

    private static double[] softmax(double[] logits) {
        double largest = Arrays.stream(logits).max().orElseThrow();
        double sum = Arrays.stream(logits).map(logit -> Math.exp(logit - largest)).sum();
        return Arrays.stream(logits).map(logit -> Math.exp(logit - largest) / sum).toArray();
    }

    private static Abstention abstention(JsonObject config, String share) {
        try {
            return new Abstention(config, Double.parseDouble(share));
        } catch (IllegalArgumentException error) {
            fail("--abstain " + share + ": " + error.getMessage());
            throw error;
        }
    }

    private static void fail(String message) {
        System.err.println(message);
        System.exit(2);
    }
}
