# yaml-language-server: $schema=../../schemas/index.json
source: data/articles
search: dense
embedder:
  name: Xenova/all-MiniLM-L6-v2
  revision: 751bff37182d3f1213fa05d7196b954e230abad9
  sha256: 759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e
