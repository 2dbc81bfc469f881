import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/** Usage: JavaProducer SERVERS TOPIC FILE. Sends a record for each line, with that as its key. */
public class JavaProducer {
    public static void main(String[] arguments) throws Exception {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", arguments[0], "max.in.flight.requests.per.connection", 1);
        var text = new StringSerializer();
        try (var producer = new KafkaProducer<>(settings, text, text)) {
            for (String key : Files.readAllLines(Path.of(arguments[2]))) {
                producer.send(new ProducerRecord<>(arguments[1], key, "java"));
            }
        }
    }
}
