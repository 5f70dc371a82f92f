import com.drew.imaging.ImageMetadataReader;
import com.drew.imaging.ImageProcessingException;
import com.drew.metadata.exif.ExifIFD0Directory;
import java.awt.color.ColorSpace;
import java.awt.image.BufferedImage;
import java.awt.image.ColorModel;
import java.awt.image.IndexColorModel;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import javax.imageio.ImageIO;

/** A picture as the model's file takes it: upright, on white, as RGB bytes row by row. It is never resized. */
record Photo(ByteBuffer pixels, int height, int width) {
    long[] shape() {
        return new long[] {1, height, width, 3};
    }

    static Photo read(Path path) throws IOException {
        byte[] content = Files.readAllBytes(path);
        BufferedImage image = ImageIO.read(new ByteArrayInputStream(withoutColourProfile(content)));
        if (image == null) {
            throw new IOException(path + " is in no format that ImageIO reads. WebP and HEIC need a plugin.");
        }
        ColorModel colours = image.getColorModel();
        int space = colours.getColorSpace().getType();
        if (space != ColorSpace.TYPE_RGB && space != ColorSpace.TYPE_GRAY) {
            throw new IOException(path + " is neither RGB nor grey. Save it as RGB.");
        }
        int orientation = orientation(content);
        boolean isSideways = orientation >= 5;
        boolean fromRight = orientation == 2 || orientation == 3 || orientation == 6 || orientation == 7;
        boolean fromBottom = orientation == 3 || orientation == 4 || orientation == 7 || orientation == 8;
        int height = isSideways ? image.getWidth() : image.getHeight();
        int width = isSideways ? image.getHeight() : image.getWidth();

        ByteBuffer pixels = ByteBuffer.allocateDirect(Math.multiplyExact(3 * width, height));
        int bands = image.getRaster().getNumBands();
        int[] samples = new int[bands * image.getWidth()];
        int[] rgba = new int[4];
        for (int y = 0; y < image.getHeight(); y++) {
            image.getRaster().getPixels(0, y, image.getWidth(), 1, samples);
            for (int x = 0; x < image.getWidth(); x++) {
                int row = isSideways ? x : y;
                int column = isSideways ? y : x;
                int at = 3 * ((fromBottom ? height - 1 - row : row) * width + (fromRight ? width - 1 - column : column));
                colourOf(colours, samples, x * bands, rgba);
                for (int channel = 0; channel < 3; channel++) {
                    pixels.put(at + channel, (byte) ((rgba[channel] * rgba[3] + 255 * (255 - rgba[3]) + 127) / 255));
                }
            }
        }
        return new Photo(pixels, height, width);
    }

    /** From the stored values. getRGB would take those of a grey picture for linear, and brighten them. */
    private static void colourOf(ColorModel colours, int[] samples, int at, int[] rgba) {
        if (colours instanceof IndexColorModel palette) {
            rgba[0] = palette.getRed(samples[at]);
            rgba[1] = palette.getGreen(samples[at]);
            rgba[2] = palette.getBlue(samples[at]);
            rgba[3] = palette.getAlpha(samples[at]);
            return;
        }
        int count = colours.getNumColorComponents();
        for (int channel = 0; channel < 3; channel++) {
            rgba[channel] = eightBits(colours, samples, at, Math.min(channel, count - 1));
        }
        rgba[3] = colours.hasAlpha() ? eightBits(colours, samples, at, count) : 255;
    }

    private static int eightBits(ColorModel colours, int[] samples, int at, int band) {
        int bits = colours.getComponentSize(band);
        return bits >= 8 ? samples[at + band] >>> (bits - 8) : samples[at + band] * 255 / ((1 << bits) - 1);
    }

    /** A phone stores its pixels as the sensor has them, and only notes how it was held. ImageIO ignores that. */
    private static int orientation(byte[] content) {
        try {
            ExifIFD0Directory tags = ImageMetadataReader.readMetadata(new ByteArrayInputStream(content), content.length)
                    .getFirstDirectoryOfType(ExifIFD0Directory.class);
            Integer value = tags == null ? null : tags.getInteger(ExifIFD0Directory.TAG_ORIENTATION);
            return value == null || value > 8 ? 1 : value;
        } catch (ImageProcessingException | IOException brokenTags) {
            return 1;
        }
    }

    /** ImageIO would convert a JPEG's colours by its profile, which training did not. The profile is in APP2. */
    private static byte[] withoutColourProfile(byte[] content) {
        ByteBuffer in = ByteBuffer.wrap(content);
        if (content.length < 2 || in.getShort(0) != (short) 0xFFD8) {
            return content;
        }
        ByteArrayOutputStream out = new ByteArrayOutputStream(content.length);
        out.write(content, 0, 2);
        int at = 2;
        while (at + 4 <= content.length && content[at] == (byte) 0xFF && content[at + 1] != (byte) 0xDA) {
            int length = Math.min(2 + Short.toUnsignedInt(in.getShort(at + 2)), content.length - at);
            if (content[at + 1] != (byte) 0xE2) {
                out.write(content, at, length);
            }
            at += length;
        }
        out.write(content, at, content.length - at);
        return out.toByteArray();
    }
}
