import ai.djl.inference.Predictor;
import ai.djl.modality.Classifications;
import ai.djl.repository.zoo.Criteria;
import ai.djl.repository.zoo.ZooModel;
import ai.djl.translate.DeferredTranslatorFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;

/**
 * Prints, for each line of a file, the likeliest label and then the probability of every label.
 *
 * <p>DJL's translator cuts a text at max_length. Predict reads on.
 */
public class Classify {
    private static final int BATCH_SIZE = 4;

    public static void main(String[] args) throws Exception {
        if (args.length != 2) {
            System.err.println("usage: Classify MODEL_FOLDER texts.txt");
            System.exit(2);
        }
        // The folder's serving.properties names the engine, the tokenizer's settings and the translator.
        Criteria<String, Classifications> criteria = Criteria.builder()
                .setTypes(String.class, Classifications.class)
                .optModelPath(Path.of(args[0]))
                .optTranslatorFactory(new DeferredTranslatorFactory())
                .build();
        List<String> texts = Files.readAllLines(Path.of(args[1]));

        try (ZooModel<String, Classifications> model = criteria.loadModel();
                Predictor<String, Classifications> predictor = model.newPredictor()) {
            for (int start = 0; start < texts.size(); start += BATCH_SIZE) {
                List<String> batch = texts.subList(start, Math.min(start + BATCH_SIZE, texts.size()));
                for (Classifications answer : predictor.batchPredict(batch)) {
                    StringBuilder line = new StringBuilder(answer.best().getClassName());
                    for (Classifications.Classification item : answer.items()) {
                        line.append('\t').append(item.getClassName()).append('=').append(item.getProbability());
                    }
                    System.out.println(line);
                }
            }
        }
    }
}
