# The examples of docs/reference/formats.md. A file without content is an image. `flags` go to `dump`.
captions:
  reads: A table or JSON records of images and their captions
  files:
    a.jpg:
    captions.csv: |
      image,caption
      a.jpg,A cat on a mat.
      a.jpg,A cat asleep.
coco_captions:
  reads: COCO's caption files
  files:
    images/a.jpg:
    captions.json: |
      {"images": [{"id": 1, "file_name": "a.jpg"}],
       "annotations": [{"image_id": 1, "caption": "A cat on a mat."}]}
imagefolder:
  reads: Images, in a folder for each class or without labels
  files:
    cat/a.jpg:
    dog/b.jpg:
label_table:
  reads: A table of images and their classes
  files:
    a.jpg:
    labels.csv: |
      image,label
      a.jpg,cat
llava:
  reads: "[Chats](../chats.md), with images, videos, tools and reasoning"
  files:
    a.jpg:
    chats.jsonl: |
      {"image": "a.jpg", "conversations": [{"from": "human", "value": "<image>Who?"}, {"from": "gpt", "value": "A cat."}]}
vqa:
  reads: Questions with answers, also [multiple choice](../formats.md#multiple-choice)
  files:
    a.jpg:
    questions.jsonl: |
      {"image": "a.jpg", "question": "What is on the mat?", "answer": "a cat"}
      {"image": "a.jpg", "question": "Which colour?", "choices": ["grey", "black"], "answer": "B"}
preferences:
  reads: "[A better and a worse answer](../preferences.md), with a sample for each pair; detected only for the task `preference`"
  flags: [--format, preferences]
  files:
    a.jpg:
    pairs.jsonl: |
      {"image": "a.jpg", "prompt": "What is this?", "chosen": "A cat.", "rejected": "A dog."}
coco:
  reads: COCO's boxes and masks
  files:
    images/a.jpg:
    instances.json: |
      {"images": [{"id": 1, "file_name": "a.jpg", "width": 640, "height": 480}],
       "categories": [{"id": 7, "name": "cat"}],
       "annotations": [{"image_id": 1, "category_id": 7, "bbox": [160, 120, 320, 240]}]}
voc:
  reads: PASCAL VOC's XML, a file for each image
  files:
    JPEGImages/a.jpg:
    Annotations/a.xml: |
      <annotation>
        <filename>a.jpg</filename>
        <object>
          <name>cat</name>
          <bndbox><xmin>161</xmin><ymin>121</ymin><xmax>480</xmax><ymax>360</ymax></bndbox>
        </object>
      </annotation>
yolo:
  reads: YOLO's text files of class, centre and size in fractions
  files:
    images/a.jpg:
    classes.txt: cat
    labels/a.txt: 0 0.5 0.5 0.5 0.5
box_table:
  reads: A table or JSON records with a row for each box
  flags: [--box-format, xyxy pixels]
  files:
    a.jpg:
    boxes.csv: |
      image,label,xmin,ymin,xmax,ymax
      a.jpg,cat,160,120,480,360
dota:
  reads: DOTA's oriented boxes, as four corners
  files:
    images/a.png:
    labelTxt/a.txt: 200 100 400 200 350 300 150 200 ship 0
kitti:
  reads: KITTI's 2D boxes
  flags: [--ignore, truncated, occluded, alpha, dimensions, location, rotation_y]
  files:
    image_2/a.png:
    label_2/a.txt: Car 0.00 0 -1.5 160 120 480 360 1.5 1.6 3.9 1 1.7 9 -1.5
labelme:
  reads: labelme's JSON, a file for each image
  files:
    a.jpg:
    a.json: |
      {"imagePath": "a.jpg", "imageWidth": 640, "imageHeight": 480,
       "shapes": [{"label": "cat", "shape_type": "rectangle", "points": [[160, 120], [480, 360]]}]}
cvat:
  reads: The export "CVAT for images"
  files:
    images/a.jpg:
    annotations.xml: |
      <annotations>
        <image name="a.jpg" width="640" height="480">
          <box label="cat" xtl="160" ytl="120" xbr="480" ybr="360"/>
        </image>
      </annotations>
label_studio:
  reads: Label Studio's JSON and JSON-MIN exports
  files:
    a.jpg:
    export.json: |
      [{"id": 1, "data": {"image": "/data/upload/1/a.jpg"}, "annotations": [{"result": [
        {"id": "r1", "type": "rectanglelabels", "from_name": "label", "to_name": "image",
         "value": {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["cat"]}}]}]}]
createml:
  reads: Create ML's JSON of boxes by centre and size, in pixels
  files:
    a.jpg:
    boxes.json: |
      [{"image": "a.jpg",
        "annotations": [{"label": "cat", "coordinates": {"x": 320, "y": 240, "width": 320, "height": 240}}]}]
shikra:
  reads: Phrases with their boxes, and text with markers for boxes and points
  files:
    a.jpg:
    phrases.jsonl: |
      {"img_path": "a.jpg", "expression": "the sleeping cat", "bbox": [160, 120, 480, 360]}
layout:
  reads: A caption with boxes, for layout-to-image models
  files:
    a.jpg:
    scenes.jsonl: |
      {"image": "a.jpg", "caption": "A cat on a mat.", "categories": ["cat"], "boxes": [[160, 120, 480, 360]]}
ocr:
  reads: The words of a page, and the fields to extract from it
  files:
    img/a.jpg:
    box/a.csv: 40,20,240,20,240,60,40,60,TOTAL 9.00
    key/a.json: '{"total": "9.00"}'
paddleocr:
  reads: PaddleOCR's `Label.txt` of a path, a tab and a JSON list
  files:
    a.jpg:
    Label.txt: "a.jpg\t[{\"transcription\": \"OPEN\", \"points\": [[40, 20], [240, 20], [240, 60], [40, 60]]}]"
fields:
  reads: Rows of [fields to extract](../how-to/documents.md#fields-in-a-table)
  flags: [--format, fields]
  files:
    a.jpg:
    receipts.csv: |
      image,company,total
      a.jpg,Corner Bakery,4.50
episodes:
  reads: A list of [fixed episodes](../episodes.md#fixed-episodes), with a sample for each image of each episode
  files:
    a.jpg:
    b.jpg:
    c.jpg:
    episodes.json: |
      {"version": 1, "episodes": [
        {"id": "first",
         "support": [{"image": "a.jpg", "category": "cat"}, {"image": "b.jpg", "category": "dog"}],
         "query": [{"image": "c.jpg", "category": "dog"}]}]}
omniglot_runs:
  reads: Omniglot's `all_runs.zip`, a folder for each episode
  files:
    run01/training/class01.png:
    run01/training/class02.png:
    run01/test/item01.png:
    run01/class_labels.txt: run01/test/item01.png run01/training/class02.png
webdataset:
  reads: Tar shards of images with their labels
  files:
    shard-000.tar:
      a.png:
      a.txt: A cat on a mat.
hf:
  reads: Parquet and Arrow files, and `datasets` objects
  files:
    a.jpg:
    train.parquet: '{"image": "a.jpg", "question": "What is on the mat?", "answer": "a cat"}'
