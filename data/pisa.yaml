# The Pisa Dataset, collected and labelled by G. Amato, F. Falchi and C. Gennaro (ISTI-CNR).
# The photos are Flickr users'.
source: pisa
base_url: https://falchi.isti.cnr.it/pisaDataset/
# Each class as the site names it, with its count in the paper's Table 2.
classes:
  Basilica San Piero: 48
  Battistero: 104
  Campo Santo_Exterior: 46
  Campo Santo_Field: 113
  Campo Santo_Portico: 138
  Certosa: 53
  Chiesa della Spina: 112
  Duomo: 130
  Guelph Tower: 71
  Leaning Tower: 119
  Palazzo Carovana: 101
  Palazzo Orologio: 92
