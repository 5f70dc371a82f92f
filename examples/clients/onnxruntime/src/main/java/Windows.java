import ai.djl.huggingface.tokenizers.Encoding;
import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;

/** Reads a text or a pair as training did: whole if it fits, else in even windows whose outputs are averaged. */
class Windows implements AutoCloseable {
    interface Model {
        /** Gets the ids, the attention mask and the type ids of one row. */
        float[] outputs(long[][] inputs) throws Exception;
    }

    private final HuggingFaceTokenizer tokenizer;
    private final int maxLength;
    /** 0 for a model that was trained on cut texts. */
    private final int windowLength;

    Windows(Path tokenizerFile, JsonObject config) throws IOException {
        maxLength = config.get("max_length").getAsInt();
        windowLength = config.has("window_length") ? config.get("window_length").getAsInt() : 0;
        // Without modelMaxLength, DJL cuts texts at 512 tokens whatever maxLength says.
        tokenizer = HuggingFaceTokenizer.newInstance(tokenizerFile, Map.of(
                "truncation", "" + (windowLength == 0), "maxLength", "" + maxLength, "modelMaxLength", "" + maxLength));
    }

    /** Takes one text, or the two of a pair. */
    Encoding encode(String... texts) {
        return texts.length == 1 ? tokenizer.encode(texts[0]) : tokenizer.encode(texts[0], texts[1]);
    }

    boolean fits(Encoding encoding) {
        return encoding.getIds().length <= maxLength;
    }

    /** Each window counts by its tokens. */
    double[] outputs(Encoding encoding, Model model) throws Exception {
        long[][] whole = {encoding.getIds(), encoding.getAttentionMask(), encoding.getTypeIds()};
        List<int[]> windows = fits(encoding) ? List.of(IntStream.range(0, whole[0].length).toArray()) : parts(encoding);
        double tokens = windows.stream().mapToInt(places -> places.length).sum();
        double[] mean = null;
        for (int[] places : windows) {
            float[] outputs = model.outputs(Arrays.stream(whole)
                    .map(input -> Arrays.stream(places).mapToLong(at -> input[at]).toArray())
                    .toArray(long[][]::new));
            mean = mean == null ? new double[outputs.length] : mean;
            for (int at = 0; at < mean.length; at++) {
                mean[at] += outputs[at] * (places.length / tokens);
            }
        }
        return mean;
    }

    /** The places of each window's tokens. All have the marks, and the shorter text if it takes at most half the room. */
    private List<int[]> parts(Encoding encoding) {
        int[] marks = places(encoding, -1), first = places(encoding, 0), second = places(encoding, 1);
        int[] shorter = first.length <= second.length ? first : second, longer = shorter == first ? second : first;
        int room = windowLength - marks.length;
        boolean isInEach = shorter.length <= room / 2;
        int count = (longer.length - 1) / (isInEach ? room - shorter.length : room / 2) + 1;
        List<int[]> windows = new ArrayList<>();
        for (int at = 0; at < count; at++) {
            List<int[]> pieces = List.of(marks, isInEach ? shorter : part(shorter, at, count), part(longer, at, count));
            windows.add(pieces.stream().flatMapToInt(Arrays::stream).sorted().toArray());
        }
        return windows;
    }

    private static int[] places(Encoding encoding, int text) {
        long[] texts = encoding.getSequenceIds();
        return IntStream.range(0, texts.length).filter(at -> texts[at] == text).toArray();
    }

    private static int[] part(int[] places, long at, int count) {
        return Arrays.copyOfRange(places, (int) (places.length * at / count), (int) (places.length * (at + 1) / count));
    }

    @Override
    public void close() {
        tokenizer.close();
    }
}
