import static java.util.concurrent.TimeUnit.SECONDS;

import com.google.gson.Gson;
import com.google.gson.reflect.TypeToken;
import com.google.protobuf.ByteString;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.stub.MetadataUtils;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.UUID;
import raincheck.store.v1.Store.GetRequest;
import raincheck.store.v1.Store.IncrementRequest;
import raincheck.store.v1.Store.PutRequest;
import raincheck.store.v1.StoreServiceGrpc;
import raincheck.store.v1.StoreServiceGrpc.StoreServiceBlockingStub;

/**
 * Uses the store from Java, with deadlines, retries and idempotency keys.
 *
 * <p>Usage: Example HOST:PORT SERVICE_CONFIG_FILE
 */
public final class Example {
  private static final Metadata.Key<String> IDEMPOTENCY_KEY =
      Metadata.Key.of("idempotency-key", Metadata.ASCII_STRING_MARSHALLER);

  private Example() {}

  public static void main(String[] args) throws IOException {
    Map<String, ?> config =
        new Gson()
            .fromJson(
                Files.readString(Path.of(args[1])),
                new TypeToken<Map<String, Object>>() {}.getType());
    ManagedChannel channel =
        ManagedChannelBuilder.forTarget(args[0])
            .usePlaintext()
            .defaultServiceConfig(config)
            .enableRetry()
            .build();
    try {
      ByteString value = ByteString.copyFromUtf8("hello from Java");
      PutRequest putRequest = PutRequest.newBuilder().setKey("greeting").setValue(value).build();
      createWriteStub(channel).put(putRequest);

      GetRequest getRequest = GetRequest.newBuilder().setKey("greeting").build();
      System.out.println(createStub(channel).get(getRequest).getEntry().getValue().toStringUtf8());

      IncrementRequest incrementRequest =
          IncrementRequest.newBuilder().setKey("visits").setDelta(1).build();
      long visitCount = createWriteStub(channel).increment(incrementRequest).getValue();
      System.out.println("visits: " + visitCount);
    } finally {
      channel.shutdownNow();
    }
  }

  /** Returns a stub for one call. One deadline covers all of its attempts. */
  private static StoreServiceBlockingStub createStub(ManagedChannel channel) {
    return StoreServiceGrpc.newBlockingStub(channel).withDeadlineAfter(10, SECONDS);
  }

  /** Returns a stub for one write. Retries reuse its idempotency key, so the write applies once. */
  private static StoreServiceBlockingStub createWriteStub(ManagedChannel channel) {
    Metadata metadata = new Metadata();
    metadata.put(IDEMPOTENCY_KEY, UUID.randomUUID().toString());
    return createStub(channel)
        .withInterceptors(MetadataUtils.newAttachHeadersInterceptor(metadata));
  }
}
