import ai.djl.huggingface.tokenizers.Encoding;
import ai.djl.inference.Predictor;
import ai.djl.modality.Classifications;
import ai.djl.modality.nlp.translator.NamedEntity;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.repository.zoo.Criteria;
import ai.djl.repository.zoo.ZooModel;
import ai.djl.translate.DeferredTranslatorFactory;
import ai.djl.translate.NoopTranslator;
import ai.djl.translate.TranslateException;
import ai.djl.util.StringPair;
import com.google.gson.Gson;
import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/** Prints, for each line of a file, the answer of a text model of any task as JSON. Tabs part the texts of a pair. */
public class Predict {
    private static final Gson JSON = new Gson();
    private static final PrintStream OUT = new PrintStream(System.out, true, StandardCharsets.UTF_8);

    /** An answer, and the probability of its least sure part. A number and spans have none here. */
    record Answer(Object prediction, Double confidence) {}

    interface Answerer<I, O> {
        Answer answer(Predictor<I, O> predictor, String line) throws TranslateException;
    }

    private final Path folder;
    private final JsonObject config;
    private final String task;
    private final List<String> labels;

    Predict(Path folder) throws Exception {
        this.folder = folder;
        config = JSON.fromJson(Files.readString(folder.resolve("config.json")), JsonObject.class);
        task = config.get("task").getAsString();
        JsonObject names = config.getAsJsonObject("id2label");
        labels = IntStream.range(0, names.size()).mapToObj(at -> names.get("" + at).getAsString()).toList();
    }

    public static void main(String[] args) throws Exception {
        if (args.length != 2) {
            System.err.println("usage: Predict MODEL_FOLDER texts.txt");
            System.exit(2);
        }
        new Predict(Path.of(args[0])).print(Files.readAllLines(Path.of(args[1])));
    }

    void print(List<String> lines) throws Exception {
        if (!List.of("text-classification", "classification", "multi_label", "regression", "tagging").contains(task)) {
            throw new IllegalArgumentException("This client does not know the task '" + task + "'.");
        }
        if (!config.has("text_column")) {
            throw new IllegalArgumentException("This client answers texts, and this model takes other inputs.");
        }
        if (task.equals("tagging")) {
            try (Tagger tagger = new Tagger(folder, config)) {
                print(lines, String.class, NamedEntity[].class,
                        (model, line) -> new Answer(tagger.spans(model, line), null));
            }
        } else if (config.get("text_column").isJsonArray()) {
            print(lines, StringPair.class, float[].class, (model, line) -> {
                String[] pair = texts(line);
                return ofOutputs(model.predict(new StringPair(pair[0], pair[1])));
            });
        } else if (task.equals("regression")) {
            print(lines, String.class, float[].class, (model, line) -> ofOutputs(model.predict(strip(line))));
        } else {
            print(lines, String.class, Classifications.class, (model, line) -> {
                Classifications given = model.predict(strip(line));
                return ofProbabilities(labels.stream().mapToDouble(name -> given.get(name).getProbability()).toArray());
            });
        }
    }

    private <I, O> void print(List<String> lines, Class<I> input, Class<O> output, Answerer<I, O> answerer)
            throws Exception {
        // The folder's serving.properties names the engine, the tokenizer's settings and the translator.
        Criteria<I, O> criteria = Criteria.builder()
                .setTypes(input, output)
                .optModelPath(folder)
                .optTranslatorFactory(new DeferredTranslatorFactory())
                .build();
        try (ZooModel<I, O> model = criteria.loadModel();
                Predictor<I, O> predictor = model.newPredictor();
                Predictor<NDList, NDList> bare = model.newPredictor(new NoopTranslator());
                Windows windows = new Windows(folder.resolve("tokenizer.json"), config)) {
            for (String line : lines) {
                if (strip(line).isEmpty()) {
                    OUT.println("null");
                    continue;
                }
                // DJL's translators would cut a long text.
                Encoding encoding = windows.encode(texts(line));
                OUT.println(JSON.toJson(windows.fits(encoding)
                        ? answerer.answer(predictor, line)
                        : ofOutputs(windows.outputs(encoding, inputs -> outputs(model, bare, inputs)))));
            }
        }
    }

    private float[] outputs(ZooModel<?, ?> model, Predictor<NDList, NDList> bare, long[][] inputs)
            throws TranslateException {
        boolean takesTypes = config.has("token_type_ids") && config.get("token_type_ids").getAsBoolean();
        try (NDManager manager = model.getNDManager().newSubManager()) {
            NDList arrays = new NDList();
            for (int at = 0; at < (takesTypes ? 3 : 2); at++) {
                arrays.add(manager.create(new long[][] {inputs[at]}));
            }
            try (NDList outputs = bare.predict(arrays)) {
                return outputs.get(0).toFloatArray();
            }
        }
    }

    /** The last text is the second of a pair, and those before it are joined into the first. */
    private String[] texts(String line) {
        if (!config.get("text_column").isJsonArray()) {
            return new String[] {strip(line)};
        }
        String[] texts = line.split("\t", -1);
        int count = config.getAsJsonArray("text_column").size();
        if (texts.length != count) {
            throw new IllegalArgumentException("Expected " + count + " texts between tabs, got '" + line + "'.");
        }
        String first = Arrays.stream(texts, 0, count - 1)
                .map(Predict::strip)
                .filter(text -> !text.isEmpty())
                .collect(Collectors.joining(" "));
        return new String[] {first, strip(texts[count - 1])};
    }

    /** String.strip would leave a no-break space, which training did not. */
    private static String strip(String text) {
        return text.replaceAll("(?U)^\\s+|\\s+$", "");
    }

    private Answer ofOutputs(float[] outputs) {
        return ofOutputs(IntStream.range(0, outputs.length).mapToDouble(at -> outputs[at]).toArray());
    }

    private Answer ofOutputs(double[] logits) {
        if (task.equals("regression")) {
            return new Answer((float) logits[0], null);
        }
        if (task.equals("multi_label")) {
            return ofProbabilities(Arrays.stream(logits).map(logit -> 1 / (1 + Math.exp(-logit))).toArray());
        }
        double largest = Arrays.stream(logits).max().orElseThrow();
        double sum = Arrays.stream(logits).map(logit -> Math.exp(logit - largest)).sum();
        return ofProbabilities(Arrays.stream(logits).map(logit -> Math.exp(logit - largest) / sum).toArray());
    }

    private Answer ofProbabilities(double[] probabilities) {
        if (!task.equals("multi_label")) {
            // Thresholds, where a model has them, favour its rare classes.
            double[] multiples = IntStream.range(0, probabilities.length)
                    .mapToDouble(at -> probabilities[at]
                            / (config.get("thresholds") instanceof JsonArray given ? given.get(at).getAsDouble() : 1))
                    .toArray();
            int best = IntStream.range(0, probabilities.length)
                    .reduce((one, other) -> multiples[other] > multiples[one] ? other : one)
                    .orElseThrow();
            return new Answer(labels.get(best), probabilities[best]);
        }
        List<String> chosen = new ArrayList<>();
        double confidence = 1;
        for (int at = 0; at < probabilities.length; at++) {
            boolean hasLabel = probabilities[at] >= config.getAsJsonArray("thresholds").get(at).getAsDouble();
            if (hasLabel) {
                chosen.add(labels.get(at));
            }
            confidence = Math.min(confidence, hasLabel ? probabilities[at] : 1 - probabilities[at]);
        }
        return new Answer(chosen, confidence);
    }
}
