// Serves shapes.proto on C++'s gRPC with reflection, and prints its port.

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>

#include <iostream>

#include "shapes.grpc.pb.h"

using grpc::ServerContext;
using grpc::Status;
using test::TestMessage;

class Shapes final : public test::Shapes::Service {
  Status Unary(ServerContext*, const TestMessage* message, TestMessage* response) override {
    *response = *message;
    return Status::OK;
  }

  Status Download(ServerContext*, const TestMessage* message,
                  grpc::ServerWriter<TestMessage>* stream) override {
    for (uint32_t sent = 0; sent < message->count() && stream->Write(*message); sent++) {
    }
    return Status::OK;
  }

  Status Upload(ServerContext*, grpc::ServerReader<TestMessage>* stream,
                TestMessage* last) override {
    while (stream->Read(last)) {
    }
    return Status::OK;
  }

  Status Chat(ServerContext*,
              grpc::ServerReaderWriter<TestMessage, TestMessage>* stream) override {
    for (TestMessage message; stream->Read(&message) && stream->Write(message);) {
    }
    return Status::OK;
  }
};

int main() {
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  Shapes shapes;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  auto server = builder.RegisterService(&shapes).BuildAndStart();
  std::cout << port << std::endl;
  server->Wait();
}
