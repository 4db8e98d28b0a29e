# The authors' own settings for B/16 are not in their repository.
about:
  summary: The same at B/16, with the temperature's warm-up
  published: 76.1 by k-NN, with other settings
extends: dino/s16
model:
  name: B/16
objective:
  teacher_temperature: [0.04, 0.07]
