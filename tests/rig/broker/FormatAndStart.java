import java.util.ArrayList;
import java.util.List;

/** Usage: PROPERTIES [FORMAT OPTION...]. Formats the storage if given options, then runs Kafka. */
public class FormatAndStart {
    public static void main(String[] arguments) {
        if (arguments.length > 1) {
            List<String> format = new ArrayList<>(List.of("format", "--config"));
            format.addAll(List.of(arguments));
            if (kafka.tools.StorageTool.execute(format.toArray(String[]::new), System.out) != 0) {
                System.exit(1);
            }
        }
        kafka.Kafka.main(new String[] {arguments[0]});
    }
}
