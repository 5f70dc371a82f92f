import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer;
import ai.djl.huggingface.tokenizers.jni.CharSpan;
import ai.djl.inference.Predictor;
import ai.djl.modality.nlp.translator.NamedEntity;
import ai.djl.translate.TranslateException;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.function.IntUnaryOperator;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

/**
 * From the tags of tokens, which DJL's translator gives, to the spans that Python gives. DJL's own grouping cuts a
 * long text off, and takes a comma for a part of the word before it. All positions count code points.
 */
class Tagger implements AutoCloseable {
    private static final Pattern SPACE = Pattern.compile("(?U)\\s");
    private static final Pattern MARK = Pattern.compile("\\p{M}");
    // Thai, Lao, Burmese, Khmer, Chinese and Japanese put no space between words, so there each token is one.
    private static final Pattern WITHIN_WORD = Pattern.compile("@?[\\p{L}\\p{M}\\p{N}&&[^\\u0e00-\\u0eff\\u1000-\\u109f"
            + "\\u1780-\\u17ff\\u2e80-\\u9fff\\uf900-\\ufaff\\x{20000}-\\x{3ffff}]]+");

    record Span(String label, int start, int end, String text) {}

    private record Range(int start, int end) {}

    /** What the model sees at once, and the part of it that it answers for. */
    private record Window(Range seen, Range own) {}

    private final HuggingFaceTokenizer tokenizer;
    private final int room;
    /** A folder of format 2 has none, and its tokens tell the words. */
    private final Pattern wordPattern;

    Tagger(Path folder, JsonObject config) throws IOException {
        tokenizer = HuggingFaceTokenizer.builder().optTokenizerPath(folder).optTruncation(false).build();
        room = config.get("max_length").getAsInt() - tokenizer.encode("").getIds().length;
        wordPattern = config.has("word_pattern")
                ? Pattern.compile(config.get("word_pattern").getAsString(), Pattern.UNICODE_CHARACTER_CLASS)
                : null;
    }

    List<Span> spans(Predictor<String, NamedEntity[]> model, String line) throws TranslateException {
        int[] text = line.codePoints().toArray();
        if (wordPattern == null) {
            List<Range> words = wordsOfTokens(text, tokens(line));
            return joined(text, words, tags(model, line, words));
        }
        // As in training, the model gets one space between each two words.
        List<Range> written = new ArrayList<>(), seen = new ArrayList<>();
        Matcher word = wordPattern.matcher(line);
        for (int chars = 0, end = 0, next = 0; word.find(); chars = word.end()) {
            int start = end + line.codePointCount(chars, word.start());
            end = start + line.codePointCount(word.start(), word.end());
            written.add(new Range(start, end));
            seen.add(new Range(next, next + end - start));
            next += end - start + 1;
        }
        String spaced = written.stream().map(each -> part(text, each.start, each.end)).collect(Collectors.joining(" "));
        return joined(text, written, tags(model, spaced, seen));
    }

    private List<CharSpan> tokens(String line) {
        return Arrays.stream(tokenizer.encode(line).getCharTokenSpans()).filter(Objects::nonNull).toList();
    }

    private String[] tags(Predictor<String, NamedEntity[]> model, String line, List<Range> words)
            throws TranslateException {
        int[] text = line.codePoints().toArray();
        String[] tags = new String[words.size()];
        Arrays.fill(tags, "O");
        int[] starts = words.stream().mapToInt(Range::start).toArray();
        for (Window window : windows(tokens(line), text.length)) {
            int offset = window.seen.start;
            String piece = part(text, offset, window.seen.end);
            Map<Integer, String> tagOfToken = new HashMap<>();
            for (NamedEntity token : model.predict(piece)) {
                tagOfToken.put(token.getIndex(), token.getEntity());
            }
            // A word gets the tag of its first token. The tokenizer's own marks have no position.
            CharSpan[] positions = tokenizer.encode(piece).getCharTokenSpans();
            for (int at = 0, previous = -1; at < positions.length; at++) {
                int word = positions[at] == null ? -1 : lastBefore(starts, offset + positions[at].getEnd());
                if (word == -1 || word == previous || offset + positions[at].getStart() >= words.get(word).end) {
                    continue;
                }
                if (window.own.start <= starts[word] && starts[word] < window.own.end) {
                    tags[word] = tagOfToken.getOrDefault(at, "O");
                }
                previous = word;
            }
        }
        return tags;
    }

    /** A word is a run of tokens that meet between two letters or digits, or after the "@" of a handle. */
    private static List<Range> wordsOfTokens(int[] text, List<CharSpan> tokens) {
        List<Range> words = new ArrayList<>();
        for (CharSpan token : tokens) {
            int start = token.getStart(), end = token.getEnd();
            while (start < end && SPACE.matcher(part(text, start, start + 1)).matches()) {
                start++;
            }
            if (start == end) {
                continue;
            }
            Range last = words.isEmpty() ? null : words.get(words.size() - 1);
            if (last != null
                    && (start < last.end || WITHIN_WORD.matcher(part(text, last.end - 1, start + 1)).matches())) {
                words.remove(words.size() - 1);
                start = last.start;
                end = Math.max(end, last.end);
            }
            // A tokenizer that strips accents leaves one that is a character of its own out of its token.
            while (end < text.length && MARK.matcher(part(text, end, end + 1)).matches()) {
                end++;
            }
            words.add(new Range(start, end));
        }
        return words;
    }

    /** Each has a quarter of its tokens on either side as context only. */
    private List<Window> windows(List<CharSpan> tokens, int length) {
        int count = tokens.size(), margin = room / 4, step = room - 2 * margin;
        if (count <= room) {
            return List.of(new Window(new Range(0, length), new Range(0, length)));
        }
        // A cut comes after a token, since some take the space before them along, and several can share a character.
        IntUnaryOperator cut = at -> at <= 0 ? 0 : at >= count ? length : tokens.get(at - 1).getEnd();
        List<Window> windows = new ArrayList<>();
        for (int own = 0; own < count; own += step) {
            Range seen = new Range(cut.applyAsInt(own - margin), cut.applyAsInt(own + step + margin));
            windows.add(new Window(seen, new Range(cut.applyAsInt(own), cut.applyAsInt(own + step))));
        }
        return windows;
    }

    /** An I- after another label starts a span, as a B- does. */
    private static List<Span> joined(int[] text, List<Range> words, String[] tags) {
        List<Span> spans = new ArrayList<>();
        for (int at = 0; at < tags.length; at++) {
            if (tags[at].equals("O")) {
                continue;
            }
            String label = tags[at].substring(2);
            int start = words.get(at).start;
            while (at + 1 < tags.length && tags[at + 1].equals("I-" + label)) {
                at++;
            }
            spans.add(new Span(label, start, words.get(at).end, part(text, start, words.get(at).end)));
        }
        return spans;
    }

    private static int lastBefore(int[] sorted, int position) {
        int found = Arrays.binarySearch(sorted, position);
        return (found >= 0 ? found : -found - 1) - 1;
    }

    private static String part(int[] text, int start, int end) {
        return new String(text, start, end - start);
    }

    @Override
    public void close() {
        tokenizer.close();
    }
}
