import pinfold


@pinfold.flow
def classify(items: pinfold.Items) -> pinfold.Results:
    """Label the sentiment of each text."""
    return pinfold.agent("classify").map(items)
