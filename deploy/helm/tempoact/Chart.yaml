apiVersion: v2
name: tempoact
description: A tempoact hub, and a set of GPU workers for each of its models
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
