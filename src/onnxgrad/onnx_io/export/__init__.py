"""From a traced graph to standard ONNX: the export table, its rules, and the file around them."""
