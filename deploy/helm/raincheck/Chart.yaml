apiVersion: v2
name: raincheck
description: A durable key-value store over gRPC that stays responsive under overload
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
