// Serves the lab's Echo on Go's gRPC, at the address in its one argument.
package main

import (
	"context"
	"log"
	"net"
	"os"

	"google.golang.org/grpc"

	lab "raincheck/lab/v1"
)

type echo struct{ lab.UnimplementedLabServiceServer }

func (echo) Echo(_ context.Context, request *lab.EchoRequest) (*lab.EchoResponse, error) {
	return &lab.EchoResponse{Body: request.Body}, nil
}

func main() {
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	lab.RegisterLabServiceServer(server, echo{})
	log.Fatal(server.Serve(listener))
}
