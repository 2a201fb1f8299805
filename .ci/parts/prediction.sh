# Prediction is as fast as in ONNX Runtime, for ResNet-50 and MiniLM. Takes options of prediction.py.
build_extension release
with_python bench/prediction.py "$@"
