"""Write a model, or a cascade, as one ONNX graph with the routing inside."""
