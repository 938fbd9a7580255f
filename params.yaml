# yaml-language-server: $schema=schemas/params.json
triage:
  # These shape behaviour, so they are part of the bundle.
  params:
    shop: Larkfield
    intents:
      delivery: where a parcel is, shipping times and addresses
      return: sending an item back, an exchange or its refund
      cancellation: stopping an order or a membership
      billing: charges, cards, payments and invoices
      account: signing in, passwords and personal details
      defect: an item that is broken, damaged or faulty
      product: a question about an item's features, size or stock
      discount: promo codes, vouchers, sales and rewards
  # These are only recorded with each run, and a flag overrides them.
  run:
    input: data/tickets.csv
    concurrency: 2  # Raise it for a hosted model.
    timeout: 300
