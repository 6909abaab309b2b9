//! The OpenAPI description. Each route is added to the router and the description in one step,
//! and this file adds what is the same for all of them.

use axum::Router;
use axum::body::Bytes;
use axum::handler::Handler;
use axum::routing::get;
use utoipa::openapi::path::{Operation, Parameter, ParameterIn};
use utoipa::openapi::request_body::RequestBody;
use utoipa::openapi::schema::AdditionalProperties;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, Object, OpenApi, Ref, RefOr, Required, Response};
use utoipa::{OpenApi as _, PartialSchema};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

use super::app::{JSON, PROBLEM, json_line, with_type};
use crate::model::{ErrorLine, Problem};

pub type Described = OpenApiRouter;
type Route = UtoipaMethodRouter;

/// The types that no route names.
#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(Problem, ErrorLine)))]
struct Shared;

const KEY: &str = "{key}";
const ANY_KEY: &str = "{*key}";

/// For a path that ends in a key, which may be empty or have slashes.
pub fn with_any_key(route: Route) -> Described {
    let (handlers, description) = (route.2.clone(), Described::new().routes(route).into_openapi());
    let paths = Vec::from_iter(
        description
            .paths
            .paths
            .keys()
            .flat_map(|path| [ANY_KEY, ""].map(|it| path.replace(KEY, it))),
    );
    paths
        .iter()
        .fold(Described::with_openapi(description), |all, path| all.route(path, handlers.clone()))
}

/// Whether a request's path is one of those that a path of the description stands for.
pub fn matches(mut pattern: &str, mut path: &str) -> bool {
    while let Some((literal, rest)) = pattern.split_once('{') {
        let (Some(value), Some((name, rest))) = (path.strip_prefix(literal), rest.split_once('}'))
        else {
            return false;
        };
        if name == "key" {
            return true;
        }
        (pattern, path) = (rest, value.trim_start_matches(|it| it != '/'));
    }
    pattern == path
}

/// Adds to a GET a POST that takes the same parameters as a form, for those too long for a URL.
pub fn also_by_post<T: 'static>(
    (schemas, mut paths, handlers): Route,
    handler: impl Handler<T, ()>,
) -> Route {
    for item in paths.paths.values_mut() {
        item.post = item.get.clone().map(|mut operation| {
            let mut form = Object::builder()
                .additional_properties(Some(AdditionalProperties::FreeForm(false)));
            for parameter in operation.parameters.take().into_iter().flatten() {
                let RefOr::T(Parameter {
                    name,
                    schema: Some(schema),
                    required,
                    parameter_in: ParameterIn::Query,
                    ..
                }) = parameter
                else {
                    continue;
                };
                form = form.property(&name, schema);
                form = if required == Required::True { form.required(name) } else { form };
            }
            let body = RequestBody::builder()
                .content("application/x-www-form-urlencoded", Content::new(Some(form)));
            operation.request_body = Some(body.build().into());
            operation.operation_id = operation.operation_id.map(|id| id + "_by_post");
            operation
        });
    }
    (schemas, paths, handlers.post(handler))
}

pub fn describe(routes: Described) -> (Router, OpenApi) {
    let (router, mut description) = routes.split_for_parts();
    description.merge(Shared::openapi());
    description.info = Info::new("lastword", env!("CARGO_PKG_VERSION"));
    description.info.description = Some(env!("CARGO_PKG_DESCRIPTION").into());
    let basic = SecurityScheme::Http(Http::new(HttpAuthScheme::Basic));
    description.components.get_or_insert_default().add_security_scheme("basic", basic);
    // A store with no users demands none.
    description.security =
        Some(vec![SecurityRequirement::new("basic", [""; 0]), SecurityRequirement::default()]);
    for (path, item) in &mut description.paths.paths {
        for operation in
            [&mut item.get, &mut item.put, &mut item.post, &mut item.delete, &mut item.patch]
                .into_iter()
                .flatten()
        {
            complete(path, operation);
        }
    }
    (router, description)
}

/// Adds the parameters in the path, and the response for errors.
fn complete(path: &str, operation: &mut Operation) {
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let parameters = names.map(|name| {
        let (schema, example, text) = match name {
            "topic" => (String::schema(), "prices".into(), "The topic's name."),
            "queue" => (u32::schema(), 0.into(), "The queue's number."),
            "node" => (u32::schema(), 4.into(), "The node's id."),
            "key" => (String::schema(), "AAPL".into(), "The key's bytes, percent-encoded."),
            "group" => (String::schema(), "billing".into(), "The group's name, percent-encoded."),
            "user" => (String::schema(), "ann".into(), "The user's name, percent-encoded."),
            _ => (String::schema(), "4f1c".into(), "As the server has given it."),
        };
        let parameter = Parameter::builder()
            .name(name)
            .parameter_in(ParameterIn::Path)
            .required(Required::True);
        parameter.schema(Some(schema)).example(Some(example)).description(Some(text)).build().into()
    });
    operation.parameters.get_or_insert_default().splice(..0, parameters);
    let problem = Response::builder().description("The request has failed.");
    let problem = problem.content(PROBLEM, Content::new(Some(Ref::from_schema_name("Problem"))));
    operation.responses.responses.insert("default".into(), problem.build().into());
}

pub fn route(description: &OpenApi) -> Router {
    let json = Bytes::from(json_line(description));
    Router::new().route("/v1/openapi.json", get(async || with_type(JSON, json)))
}
