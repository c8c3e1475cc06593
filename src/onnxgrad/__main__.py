from onnxgrad.cli import main

main()
