"""What a YOLO model is: head layouts, images, letterbox, reference NMS and mAP. No GPU, no HTTP."""
