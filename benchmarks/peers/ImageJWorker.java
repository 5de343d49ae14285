import ij.IJ;
import ij.ImagePlus;
import ij.plugin.filter.EDM;
import ij.plugin.filter.GaussianBlur;
import ij.process.ByteProcessor;
import ij.process.ImageProcessor;
import java.util.Scanner;

/**
 * Applies a Gaussian blur, a threshold and a watershed transform for each stdin line
 * "path, threshold method, sigma". Overwrites the file with the mask, and prints the elapsed time in seconds.
 */
public class ImageJWorker {
    public static void main(String[] arguments) {
        for (Scanner scanner = new Scanner(System.in); scanner.hasNextLine(); ) {
            String[] request = scanner.nextLine().split("\t");
            ImageProcessor image = IJ.openImage(request[0]).getProcessor();
            long startNanoseconds = System.nanoTime();
            new GaussianBlur().blurGaussian(image, Double.parseDouble(request[2]));
            image.setAutoThreshold(request[1] + " dark");
            ByteProcessor mask = image.createMask();
            ij.Prefs.blackBackground = true;
            new EDM().toWatershed(mask);
            double elapsedSeconds = (System.nanoTime() - startNanoseconds) / 1e9;
            IJ.saveAsTiff(new ImagePlus("", mask), request[0]);
            System.out.println(elapsedSeconds);
        }
        System.exit(0);
    }
}
