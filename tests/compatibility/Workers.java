import java.nio.ByteBuffer;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import java.util.zip.CRC32;
import java.util.zip.Deflater;

/** Threads that keep the virtual machine, its compilers and its native libraries allocating. */
public class Workers {
    static long computeChecksum(int seed) {
        var checksum = new CRC32();
        var rows = new TreeMap<Integer, String>();
        for (int i = 0; i < 500; i++) {
            rows.put(i * seed % 97, "row " + i);
            var packed = ByteBuffer.allocateDirect(2000 + i);
            var deflater = new Deflater();
            // An array would lock out the collector, which then warns at random.
            var text = rows.toString().getBytes();
            deflater.setInput(ByteBuffer.allocateDirect(text.length).put(text).flip());
            deflater.finish();
            deflater.deflate(packed);
            deflater.end();
            checksum.update(packed.flip());
        }
        if (seed % 8 == 0) System.gc();
        return checksum.getValue();
    }

    public static void main(String[] arguments) throws Exception {
        var results = IntStream.rangeClosed(1, 64)
            .mapToObj(seed -> CompletableFuture.supplyAsync(() -> computeChecksum(seed), task -> new Thread(task).start()))
            .toList();
        int status = new ProcessBuilder("true").start().waitFor();
        System.out.println(results.stream().mapToLong(CompletableFuture::join).sum() + status);
    }
}
