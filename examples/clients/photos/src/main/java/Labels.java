import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;

/** What a model's outputs mean, by the config.json of its folder, and the pictures to answer. */
record Labels(JsonObject config, Abstention abstention, List<String> paths) {
    static Labels forCommand(String name, String[] args) throws IOException {
        boolean abstains = args.length > 1 && args[1].equals("--abstain");
        List<String> paths = Arrays.stream(args).skip(abstains ? 3 : 1).toList();
        if (paths.isEmpty()) {
            fail("usage: " + name + " MODEL_FOLDER [--abstain SHARE] PICTURE...");
        }
        JsonObject config = JsonParser.parseString(Files.readString(Path.of(args[0], "config.json"))).getAsJsonObject();
        if (!"\"image\"".equals(String.valueOf(config.get("inputs")))) {
            fail("This client takes pictures, and the model in " + args[0] + " does not.");
        }
        return new Labels(config, new Abstention(config, abstains ? Double.parseDouble(args[2]) : 0), paths);
    }

    /** With the prediction that Python gives: a class, a list of labels, a number, or null where it abstains. */
    JsonObject answer(String path, float[] outputs) {
        JsonObject answer = new JsonObject();
        answer.addProperty("path", path);
        String task = config.get("task").getAsString();
        if (task.equals("regression")) {
            answer.addProperty("prediction", outputs[0]);
            return answer;
        }
        boolean hasSeveral = task.equals("multi_label");
        double[] logits = IntStream.range(0, outputs.length).mapToDouble(at -> outputs[at]).toArray();
        double[] shares = hasSeveral ? Arrays.stream(logits).map(x -> 1 / (1 + Math.exp(-x))).toArray() : softmax(logits);
        JsonObject probabilities = new JsonObject();
        JsonArray chosen = new JsonArray();
        int best = 0;
        for (int at = 0; at < shares.length; at++) {
            probabilities.addProperty(label(at), shares[at]);
            if (shares[at] >= threshold(at)) {
                chosen.add(label(at));
            }
            best = shares[at] / threshold(at) > shares[best] / threshold(best) ? at : best;
        }
        if (abstention.isUnsure(shares)) {
            answer.add("prediction", null);
        } else if (hasSeveral) {
            answer.add("prediction", chosen);
        } else {
            answer.addProperty("prediction", label(best));
        }
        answer.add("probabilities", probabilities);
        return answer;
    }

    private String label(int at) {
        return config.getAsJsonObject("id2label").get(Integer.toString(at)).getAsString();
    }

    private double threshold(int at) {
        JsonElement thresholds = config.get("thresholds");
        return thresholds == null || thresholds.isJsonNull() ? 0.5 : thresholds.getAsJsonArray().get(at).getAsDouble();
    }

    private static double[] softmax(double[] logits) {
        double largest = Arrays.stream(logits).max().orElseThrow();
        double sum = Arrays.stream(logits).map(logit -> Math.exp(logit - largest)).sum();
        return Arrays.stream(logits).map(logit -> Math.exp(logit - largest) / sum).toArray();
    }

    private static void fail(String message) {
        System.err.println(message);
        System.exit(2);
    }
}
