import ai.onnxruntime.OnnxJavaType;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtSession;
import java.nio.file.Path;
import java.util.Map;

/** Prints a line of JSON for each picture, from the folder's model.onnx. */
public class WithOnnxRuntime {
    public static void main(String[] args) throws Exception {
        Labels labels = Labels.forCommand("WithOnnxRuntime", args);
        OrtEnvironment runtime = OrtEnvironment.getEnvironment();
        runtime.setTelemetry(false);
        try (OrtSession session = runtime.createSession(Path.of(args[0], "model.onnx").toString())) {
            for (String path : labels.paths()) {
                Photo photo = Photo.read(Path.of(path));
                try (OnnxTensor pixels = OnnxTensor.createTensor(runtime, photo.pixels(), photo.shape(), OnnxJavaType.UINT8);
                        OrtSession.Result result = session.run(Map.of("pixels", pixels))) {
                    System.out.println(labels.answer(path, ((float[][]) result.get(0).getValue())[0]));
                }
            }
        }
    }
}
