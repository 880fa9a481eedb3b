"""Write an OccamNet as one ONNX graph with the routing inside."""
