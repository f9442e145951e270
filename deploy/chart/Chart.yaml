apiVersion: v2
name: kvxferd
description: Prefill and decode pods, each with kvxferd as a native sidecar, behind vllm-router
version: 0.2.0
appVersion: 0.1.0
# Native sidecars are on by default from here.
kubeVersion: ">=1.29.0-0"
