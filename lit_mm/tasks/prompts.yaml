caption:
  - Describe the image.
  - Write a short caption for this picture.
  - What does this image show?
  - Give a description of the scene in one sentence.
  - Say briefly what you see.
ocr:
  - Read all the text in the image.
  - Write out the words in this picture.
  - What does the text say?
  - Transcribe this image.
extract:
  - Extract the fields of this document as JSON.
  - Give the key information in the image as JSON.
detection:
  - Find all objects in the image.
  - List every object with its box.
  - Locate the objects in this picture.
  - "Find every {categories} in the image."
  - "Locate each {categories}."
  - "List all boxes of: {categories}."
rec:
  - "Where is {phrase}?"
  - "Give the box of {phrase}."
  - "Locate {phrase} in the image."
reg:
  - "What is in {box}?"
  - "Describe the region {box}."
  - "Name the object at {box}."
fewshot_detection:
  - "Find every {category} in this image."
  - "Locate each {category} here."
fewshot_classification:
  - Which label does this one have?
  - What is the label of this image?
