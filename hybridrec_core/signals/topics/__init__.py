"""Topic models: the relevance model, fitted by Gibbs sampling, and continuous pLSI, fitted by EM."""
