apiVersion: v2
name: shardbag
description: Serves the embedding tables of one or several models from routers and shards
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
