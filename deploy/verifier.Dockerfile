# From the repository's root: docker build -f deploy/verifier.Dockerfile -t vigor-verifier:0.1.0 .
FROM python:3.11-slim-bookworm
# For tasks in C++.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# More extras of vigor-rl, such as gym.
ARG EXTRAS=""
RUN --mount=type=bind,target=/src pip install --no-cache-dir --constraint /src/constraints.txt \
    "/src[verifier${EXTRAS:+,$EXTRAS}]"
RUN useradd --uid 10001 --user-group --create-home vigor
USER 10001
WORKDIR /srv
ENV VIGOR_HOST=0.0.0.0
EXPOSE 8701
ENTRYPOINT ["vigor"]
CMD ["serve", "verifier"]
