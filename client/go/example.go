// Uses the store from Go, with deadlines, retries and idempotency keys.
//
// Usage: example HOST:PORT SERVICE_CONFIG_FILE
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"example/storepb"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: example HOST:PORT SERVICE_CONFIG_FILE")
	}
	if err := runExample(os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func runExample(address, configPath string) error {
	config, err := os.ReadFile(configPath)
	if err != nil {
		return err
	}
	conn, err := grpc.Dial(address, grpc.WithInsecure(), grpc.WithDefaultServiceConfig(string(config)))
	if err != nil {
		return err
	}
	defer conn.Close()
	store := storepb.NewStoreServiceClient(conn)

	// One deadline covers all attempts of all three calls.
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()

	putRequest := &storepb.PutRequest{Key: "greeting", Value: []byte("hello from Go")}
	if _, err := store.Put(withIdempotencyKey(ctx), putRequest); err != nil {
		return err
	}

	getResponse, err := store.Get(ctx, &storepb.GetRequest{Key: "greeting"})
	if err != nil {
		return err
	}
	fmt.Printf("%s\n", getResponse.GetEntry().GetValue())

	incrementResponse, err := store.Increment(withIdempotencyKey(ctx), &storepb.IncrementRequest{Key: "visits", Delta: 1})
	if err != nil {
		return err
	}
	fmt.Println("visits:", incrementResponse.GetValue())
	return nil
}

// withIdempotencyKey returns the context for one write. Retries reuse its key, so the write
// applies once.
func withIdempotencyKey(ctx context.Context) context.Context {
	key := make([]byte, 16)
	if _, err := rand.Read(key); err != nil {
		panic(err)
	}
	return metadata.AppendToOutgoingContext(ctx, "idempotency-key", hex.EncodeToString(key))
}
