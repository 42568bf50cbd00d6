apiVersion: v2
name: tempoact
description: tempoact hubs, each with a set of GPU workers for each model
version: 0.3.0  # Helm needs it written here; a test compares it with tempoact.__version__
kubeVersion: ">=1.26.0-0"
