import ai.djl.inference.Predictor;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.repository.zoo.Criteria;
import ai.djl.repository.zoo.ZooModel;
import ai.djl.translate.NoBatchifyTranslator;
import ai.djl.translate.TranslatorContext;
import java.nio.file.Path;

/** Prints a line of JSON for each picture, from the folder's model.pt. */
public class WithDjl {
    /** DJL's own translator of images would resize and normalize, which the file does by itself. */
    static class RawPixels implements NoBatchifyTranslator<Photo, float[]> {
        @Override
        public NDList processInput(TranslatorContext context, Photo photo) {
            return new NDList(context.getNDManager().create(photo.pixels(), new Shape(photo.shape()), DataType.UINT8));
        }

        @Override
        public float[] processOutput(TranslatorContext context, NDList outputs) {
            return outputs.singletonOrThrow().toFloatArray();
        }
    }

    public static void main(String[] args) throws Exception {
        Labels labels = Labels.forCommand("WithDjl", args);
        // Else DJL reports its use over the network.
        System.setProperty("OPT_OUT_TRACKING", "true");
        System.setProperty("ai.djl.offline", "true");
        // Else libtorch compiles the graph again for new sizes.
        System.setProperty("ai.djl.pytorch.graph_optimizer", "false");
        Criteria<Photo, float[]> criteria = Criteria.builder()
                .setTypes(Photo.class, float[].class)
                .optModelPath(Path.of(args[0], "model.pt"))
                .optEngine("PyTorch")
                .optOption("mapLocation", "true")
                .optTranslator(new RawPixels())
                .build();
        try (ZooModel<Photo, float[]> model = criteria.loadModel();
                Predictor<Photo, float[]> predictor = model.newPredictor()) {
            for (String path : labels.paths()) {
                System.out.println(labels.answer(path, predictor.predict(Photo.read(Path.of(path)))));
            }
        }
    }
}
