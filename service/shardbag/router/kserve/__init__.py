"""KServe v2, the Open Inference Protocol, as one more way to call `Router.lookup`."""
