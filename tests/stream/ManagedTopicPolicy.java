import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Restricts the topics whose names start with "managed.", as a managed Kafka does. */
public class ManagedTopicPolicy implements CreateTopicPolicy {
  @Override
  public void validate(RequestMetadata request) {
    if (!request.topic().startsWith("managed.")) return;
    if (request.configs().containsKey("segment.ms")) {
      throw new PolicyViolationException("Config property 'segment.ms' is not allowed");
    }
    if (request.numPartitions() > 8) {
      throw new PolicyViolationException("A topic may have at most 8 partitions");
    }
  }

  @Override
  public void configure(Map<String, ?> configs) {}

  @Override
  public void close() {}
}
