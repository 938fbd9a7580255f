stages:
  index:
    cmd: pinfold build indexes
    deps: [artifacts/indexes, data/articles.csv]
    outs: [build/indexes]
  bundle:
    cmd: pinfold build bundle
    deps: [artifacts, build/indexes, flows, requirements.lock, tasks]
    params: [support.params]
    outs: [build/bundle]
