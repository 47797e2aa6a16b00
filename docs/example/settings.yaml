hints:
  shop:
    kinds: {store: category}
target: shop.department
seed: 1  # Makes the example repeatable. With real data, omit it to get a secret seed.
