root: null
labeled_fraction: 1.0  # The fraction of train whose masks are used. The others are hidden.
split_seed: ${seed}  # The seed of that subset
# The images to pseudo-label: hidden (see above), extra (those that have no mask), val, test
unlabeled: [hidden, extra]
score_training_images: false  # In your own directory, also score `model` or `snet.init` on its training images
limit: null  # Truncate each set to this many images
