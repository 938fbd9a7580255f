"""The one way to execute: a bundle, an input and a source of answers. The only home of Prefect."""
