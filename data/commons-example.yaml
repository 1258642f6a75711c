# A dataset from Wikimedia Commons: a label, then the category that holds its photos.
source: commons
contact: null # Wikimedia requires your email address or web page here
per_class: 60
classes:
  Brandenburg Gate: Brandenburg Gate
  Berlin Cathedral: Berlin Cathedral
  Reichstag: Reichstag (building)
  Victory Column: Berlin Victory Column
  TV Tower: Berliner Fernsehturm
