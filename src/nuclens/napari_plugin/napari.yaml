name: nuclens
display_name: nuclens
contributions:
  commands:
    - id: nuclens.correct
      title: Correct outlines
      python_name: nuclens.napari_plugin.correction_widget:CorrectionWidget
    - id: nuclens.segment
      title: Segment nuclei
      python_name: nuclens.napari_plugin.segmentation_widget:SegmentationWidget
  widgets:
    - command: nuclens.correct
      display_name: Correct outlines
    - command: nuclens.segment
      display_name: Segment nuclei
