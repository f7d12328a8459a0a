apiVersion: v2
name: nybble
description: Serves a low-bit language model over the OpenAI API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for the preStop hook's sleep action
