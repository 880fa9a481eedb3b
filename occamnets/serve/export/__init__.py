"""Write a model, or a cascade, as ONNX: one graph with the routing inside, or one for each step."""
