source: data/articles.csv
