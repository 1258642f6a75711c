# Synthetic buildings, drawn on the spot. They show how the pipeline works, and say nothing about
# real photos.
source: sample
buildings: 8
views: 40
seed: 0
