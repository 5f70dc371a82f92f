import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import java.util.Map;
import java.util.TreeMap;

/** Tells the rows that are less sure than all but a share of the held-out rows, as Predictor(abstain=share) does. */
final class Abstention {
    private static final double SMALLEST = 1e-15;

    private final JsonObject config;
    private final double leastSureness;

    /** Throws an IllegalArgumentException that says why this model cannot abstain on that share. */
    Abstention(JsonObject config, double share) {
        if (!(share >= 0 && share < 1)) {
            throw new IllegalArgumentException("The share must be from 0 to below 1. For 5%, give 0.05.");
        }
        this.config = config;
        leastSureness = share == 0 ? 0 : surenessAt(share);
    }

    boolean isUnsure(double[] probabilities) {
        return leastSureness > 0 && sureness(probabilities) < leastSureness;
    }

    /** The answer's probability beside a typical other class or, with several labels, its least sure yes or no. */
    private double sureness(double[] probabilities) {
        if (!config.get("task").getAsString().equals("multi_label")) {
            int best = 0;
            for (int at = 1; at < probabilities.length; at++) {
                if (probabilities[at] / threshold(at) > probabilities[best] / threshold(best)) {
                    best = at;
                }
            }
            double lead = 0;
            for (double probability : probabilities) {
                lead += Math.log(Math.max(probabilities[best], SMALLEST) / Math.max(probability, SMALLEST));
            }
            return 1 / (1 + Math.exp(-lead / Math.max(1, probabilities.length - 1)));
        }
        double least = 1;
        for (int at = 0; at < probabilities.length; at++) {
            least = Math.min(least, probabilities[at] >= threshold(at) ? probabilities[at] : 1 - probabilities[at]);
        }
        return least;
    }

    /** Classes with no thresholds are all alike. */
    private double threshold(int label) {
        return config.get("thresholds") instanceof JsonArray thresholds ? thresholds.get(label).getAsDouble() : 1;
    }

    private double surenessAt(double share) {
        if (config.get("task").getAsString().equals("regression")) {
            throw new IllegalArgumentException("A number has no confidence, so this model cannot abstain.");
        }
        JsonObject heldOut = config.getAsJsonObject("held_out_sureness");
        if (heldOut == null) {
            throw new IllegalArgumentException("This folder does not store how sure the model is of held-out rows. "
                    + "Repeat the run's command with resume=true.");
        }
        TreeMap<Double, Double> stored = new TreeMap<>();
        heldOut.getAsJsonObject("at_share").entrySet()
                .forEach(each -> stored.put(Double.valueOf(each.getKey()), each.getValue().getAsDouble()));
        Map.Entry<Double, Double> below = stored.floorEntry(share);
        Map.Entry<Double, Double> above = stored.higherEntry(share);
        if (below == null) {
            throw new IllegalArgumentException("The " + heldOut.get("rows") + " held-out rows of this model are too few "
                    + "for so small a share." + (above == null ? "" : " Give " + above.getKey() + " or more."));
        }
        if (above == null) {
            return below.getValue();
        }
        double part = (share - below.getKey()) / (above.getKey() - below.getKey());
        return below.getValue() + part * (above.getValue() - below.getValue());
    }
}
