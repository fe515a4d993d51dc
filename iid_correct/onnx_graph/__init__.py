"""Reading, partitioning and running ONNX graphs."""
