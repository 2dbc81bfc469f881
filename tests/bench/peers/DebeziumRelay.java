import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.util.ArrayList;
import java.util.Properties;
import java.util.concurrent.Future;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.connect.source.SourceRecord;

/** Debezium's outbox router in the embedded engine. Arguments are NAME=VALUE properties. */
public class DebeziumRelay {
    private static final String[] DEFAULTS = {
        "name=bench",
        "connector.class=io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname=127.0.0.1",
        "database.user=postgres",
        "plugin.name=pgoutput",
        "slot.name=bench",
        "publication.name=debezium",
        "topic.prefix=bench",
        "table.include.list=public.outbox",
        "snapshot.mode=no_data",
        "offset.storage=org.apache.kafka.connect.storage.FileOffsetBackingStore",
        "transforms=outbox",
        "transforms.outbox.type=io.debezium.transforms.outbox.EventRouter",
        "producer.acks=all",
        "producer.enable.idempotence=true",
    };

    public static void main(String[] arguments) {
        var engine = new Properties();
        var client = new Properties();
        for (String[] settings : new String[][] {DEFAULTS, arguments}) {
            for (String setting : settings) {
                String[] pair = setting.split("=", 2);
                (pair[0].startsWith("producer.") ? client : engine)
                        .setProperty(pair[0].replaceFirst("^producer\\.", ""), pair[1]);
            }
        }
        var producer = new KafkaProducer<>(client, new StringSerializer(), new StringSerializer());
        DebeziumEngine.create(Connect.class)
                .using(engine)
                .notifying((events, committer) -> {
                    var sends = new ArrayList<Future<?>>(events.size());
                    for (var event : events) {
                        sends.add(producer.send(toKafka(event.value())));
                    }
                    producer.flush();
                    for (var send : sends) {
                        try {
                            send.get();
                        } catch (java.util.concurrent.ExecutionException failure) {
                            throw new IllegalStateException(failure);
                        }
                    }
                    for (var event : events) {
                        committer.markProcessed(event);
                    }
                    committer.markBatchFinished();
                })
                .build()
                .run();
        System.exit(1);
    }

    private static ProducerRecord<String, String> toKafka(SourceRecord source) {
        var record = new ProducerRecord<>(
                source.topic(), (String) source.key(), (String) source.value());
        record.headers().add("id", source.headers().lastWithName("id").value().toString().getBytes());
        return record;
    }
}
