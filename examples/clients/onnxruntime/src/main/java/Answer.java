import ai.djl.huggingface.tokenizers.Encoding;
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

        OrtEnvironment runtime = OrtEnvironment.getEnvironment();
        runtime.setTelemetry(false);
        try (Windows windows = new Windows(file.resolveSibling("tokenizer.json"), config);
                OrtSession session = runtime.createSession(file.toString())) {
            for (String line : Files.readAllLines(Path.of(args[1]))) {
                String[] pair = line.split("\t", -1);
                if (takesPairs && pair.length != 2) {
                    fail("This model takes two texts with a tab between them, got '" + line + "'.");
                }
                Encoding encoding =
                        takesPairs ? windows.encode(pair[0].strip(), pair[1].strip()) : windows.encode(line.strip());
                double[] values = meaning(task, windows.outputs(encoding, inputs -> outputs(runtime, session, inputs)));
                StringJoiner answer = new StringJoiner("\t");
                for (int at = 0; at < values.length; at++) {
                    answer.add(config.getAsJsonObject("id2label").get(Integer.toString(at)).getAsString() + "=" + values[at]);
                }
                System.out.println(abstention.isUnsure(values) ? "no answer" : answer);
            }
        }
    }

    /** One row in each call, as the int8 file requires. Threads may share the session. */
    private static float[] outputs(OrtEnvironment runtime, OrtSession session, long[][] inOrder) throws OrtException {
        Map<String, OnnxTensor> inputs = new HashMap<>();
        for (String name : session.getInputNames()) {
            inputs.put(name, OnnxTensor.createTensor(runtime, new long[][] {inOrder[inputs.size()]}));
        }
        try (OrtSession.Result result = session.run(inputs)) {
            return ((float[][]) result.get(0).getValue())[0];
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
