// Serves shapes.proto on Go's gRPC with reflection, and prints its port.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"

	"google.golang.org/grpc"
	_ "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/reflection"

	"shapes/pb"
)

type shapes struct{ pb.UnimplementedShapesServer }

func (shapes) Unary(_ context.Context, message *pb.TestMessage) (*pb.TestMessage, error) {
	return message, nil
}

func (shapes) Download(message *pb.TestMessage, stream pb.Shapes_DownloadServer) error {
	for sent := uint32(0); sent < message.Count; sent++ {
		if err := stream.Send(message); err != nil {
			return err
		}
	}
	return nil
}

func (shapes) Upload(stream pb.Shapes_UploadServer) error {
	if err := forEach(stream.Recv, func(*pb.TestMessage) error { return nil }); err != nil {
		return err
	}
	return stream.SendAndClose(&pb.TestMessage{})
}

func (shapes) Chat(stream pb.Shapes_ChatServer) error { return forEach(stream.Recv, stream.Send) }

func forEach(receive func() (*pb.TestMessage, error), handle func(*pb.TestMessage) error) error {
	for {
		message, err := receive()
		if err == io.EOF {
			return nil
		}
		if err == nil {
			err = handle(message)
		}
		if err != nil {
			return err
		}
	}
}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	pb.RegisterShapesServer(server, shapes{})
	reflection.Register(server)
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	log.Fatal(server.Serve(listener))
}
