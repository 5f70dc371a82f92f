import static org.bytedeco.pytorch.global.torch.cross_entropy;
import static org.bytedeco.pytorch.global.torch.load;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.function.Supplier;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Adam;
import org.bytedeco.pytorch.AdamOptions;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.JitModule;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.parameter_iterator;
import org.bytedeco.pytorch.parameter_list;

/** Trains an archive on lines of "LABEL_INDEX TOKEN_ID TOKEN_ID ...", taken as one batch, and saves it. */
public class FineTune {
    private static final int STEPS = 20;

    public static void main(String[] args) throws Exception {
        if (args.length != 4) {
            System.err.println("usage: FineTune MODEL_FOLDER/model.pt PAD_TOKEN_ID labelled-ids.txt OUTPUT.pt");
            System.exit(2);
        }
        List<long[]> rows = Files.readAllLines(Path.of(args[2])).stream()
                .map(line -> Arrays.stream(line.split(" ")).mapToLong(Long::parseLong).toArray())
                .toList();
        int longest = rows.stream().mapToInt(row -> row.length - 1).max().orElseThrow();
        long[] ids = new long[rows.size() * longest];
        long[] mask = new long[ids.length];
        Arrays.fill(ids, Long.parseLong(args[1]));
        for (int index = 0; index < rows.size(); index++) {
            int length = rows.get(index).length - 1;
            System.arraycopy(rows.get(index), 1, ids, index * longest, length);
            Arrays.fill(mask, index * longest, index * longest + length, 1);
        }
        Tensor inputIds = Tensor.create(ids, rows.size(), longest);
        Tensor attentionMask = Tensor.create(mask, rows.size(), longest);
        Tensor targets = Tensor.create(rows.stream().mapToLong(row -> row[0]).toArray());

        JitModule model = load(args[0]);
        Adam optimizer = new Adam(gatherParameters(model), new AdamOptions(1e-4));
        Supplier<Tensor> loss = () -> {
            IValueVector inputs = new IValueVector(new IValue(inputIds), new IValue(attentionMask));
            return cross_entropy(model.forward(inputs).toTensor(), targets);
        };
        System.out.println("loss before: " + loss.get().item_float());
        model.train();
        for (int step = 0; step < STEPS; step++) {
            // The scope frees the step's tensors at once; the garbage collector does not see how large they are.
            try (PointerScope scope = new PointerScope()) {
                optimizer.zero_grad();
                loss.get().backward();
                optimizer.step();
            }
        }
        model.eval();
        System.out.println("loss after: " + loss.get().item_float());
        model.save(args[3]);
    }

    /** Counts up to size(): equals() on these iterators compares addresses, so it never finds the end. */
    static TensorVector gatherParameters(JitModule model) {
        parameter_list parameters = model.parameters();
        TensorVector gathered = new TensorVector();
        parameter_iterator iterator = parameters.begin();
        for (long left = parameters.size(); left > 0; left--, iterator.increment()) {
            gathered.push_back(iterator.access().requires_grad_(true));
        }
        return gathered;
    }
}
