import ai.djl.Model;
import ai.djl.huggingface.tokenizers.Encoding;
import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.nn.Block;
import ai.djl.nn.LambdaBlock;
import ai.djl.nn.Parameter;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;

/** Puts a new layer on a model folder's archive, and trains both on lines of "LABEL<tab>TEXT", taken as one batch. */
public class TrainNewHead {
    private static final int STEPS = 20;

    public static void main(String[] args) throws Exception {
        if (args.length != 2) {
            System.err.println("usage: TrainNewHead MODEL_FOLDER labelled.tsv");
            System.exit(2);
        }
        Path folder = Path.of(args[0]);
        List<String[]> rows = Files.readAllLines(Path.of(args[1])).stream().map(line -> line.split("\t", 2)).toList();
        List<String> labels = rows.stream().map(row -> row[0]).distinct().sorted().toList();

        try (HuggingFaceTokenizer tokenizer = HuggingFaceTokenizer.newInstance(folder);
                Model archive = Model.newInstance("model", "PyTorch");
                Model model = Model.newInstance("with-new-head", "PyTorch")) {
            // Without trainParam the archive's weights are frozen.
            archive.load(folder, "model", Map.of("trainParam", "true", "mapLocation", "true"));

            NDManager manager = model.getNDManager();
            Encoding[] encodings = tokenizer.batchEncode(rows.stream().map(row -> row[1]).toList());
            NDList inputs = new NDList(
                    manager.create(Arrays.stream(encodings).map(Encoding::getIds).toArray(long[][]::new)),
                    manager.create(Arrays.stream(encodings).map(Encoding::getAttentionMask).toArray(long[][]::new)));
            long[] labelIndexes = rows.stream().mapToLong(row -> labels.indexOf(row[0])).toArray();
            NDList targets = new NDList(manager.create(labelIndexes));

            // Add the archive's block itself. A Predictor would run it in inference mode, and the new layer would
            // fail with "Inference tensors cannot be saved for backward".
            Block encoder = archive.getBlock();
            Block head = Linear.builder().setUnits(labels.size()).build();
            // DJL finds the head's input size by a trial run on floats, which an embedding would refuse.
            Block asIntegers = new LambdaBlock(list ->
                    new NDList(list.stream().map(array -> array.toType(DataType.INT64, true)).toList()));
            model.setBlock(new SequentialBlock().addAll(asIntegers, encoder, head));

            Loss loss = Loss.softmaxCrossEntropyLoss();
            Optimizer adam = Optimizer.adam().optLearningRateTracker(Tracker.fixed(1e-4f)).build();
            try (Trainer trainer = model.newTrainer(new DefaultTrainingConfig(loss).optOptimizer(adam))) {
                trainer.initialize(inputs.getShapes());
                List<NDArray> weights = encoder.getParameters().values().stream().map(Parameter::getArray).toList();
                List<float[]> original = weights.stream().map(NDArray::toFloatArray).toList();

                System.out.println("loss before: " + loss.evaluate(targets, trainer.evaluate(inputs)).getFloat());
                for (int step = 0; step < STEPS; step++) {
                    try (NDManager scope = manager.newSubManager();
                            GradientCollector collector = trainer.newGradientCollector()) {
                        // What is computed from these is freed with the scope.
                        scope.tempAttachAll(inputs, targets);
                        collector.backward(loss.evaluate(targets, trainer.forward(inputs)));
                    }
                    trainer.step();
                }
                System.out.println("loss after: " + loss.evaluate(targets, trainer.evaluate(inputs)).getFloat());

                long changed = IntStream.range(0, weights.size())
                        .filter(index -> !Arrays.equals(original.get(index), weights.get(index).toFloatArray()))
                        .count();
                System.out.println(changed + " of the archive's " + weights.size() + " parameters changed");
            }
        }
    }
}
